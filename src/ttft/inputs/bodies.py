from ttft.apis.known import output_limit as output_limit  # SHIM
from ttft.apis.segments import prompt_text as prompt_text  # SHIM
