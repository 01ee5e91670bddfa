from ttft.apis.api import Api

OLLAMA = Api.OLLAMA
