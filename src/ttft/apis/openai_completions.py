from ttft.apis.api import Api

OPENAI_COMPLETIONS = Api.OPENAI_COMPLETIONS
