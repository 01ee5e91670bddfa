"""Dense Llama, Qwen2 and Qwen3 models on a CPU, with OpenVINO's paged attention."""

import sys

# Importing OpenVINO imports its converter if it can, and that sends usage statistics.
sys.modules.setdefault("openvino.tools.ovc", None)  # type: ignore[arg-type]
