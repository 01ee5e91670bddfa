from ttft.apis.api import Api

GEMINI = Api.GEMINI
