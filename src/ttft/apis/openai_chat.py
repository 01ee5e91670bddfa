from ttft.apis.api import Api

OPENAI_CHAT = Api.OPENAI_CHAT
