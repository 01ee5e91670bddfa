from ttft.apis.api import Api

ANTHROPIC = Api.ANTHROPIC
