from ttft.apis.api import Api

OPENAI_RESPONSES = Api.OPENAI_RESPONSES
