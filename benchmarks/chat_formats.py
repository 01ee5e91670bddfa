"""Which chat templates' thinking and tool calls `ttft serve` understands.

python -m benchmarks.chat_formats LLAMA_CPP/models/templates
"""

import sys
from pathlib import Path

from benchmarks.servers import demo_gguf
from ttft.engine.backends import backend_of
from ttft.engine.prepare import Preparer
from ttft.engine.settings import Kernels

_NOT_FOR_CHAT = ("-tts", "-ASR", "translategemma")

if __name__ == "__main__":
    model = backend_of(Kernels.OPENVINO).load_model(Path(demo_gguf()), has_weights=False)
    paths = sorted(Path(sys.argv[1]).glob("*.jinja"))
    paths = [path for path in paths if not any(word in path.name for word in _NOT_FOR_CHAT)]
    warned = 0
    for path in paths:
        model.chat_template = path.read_text()
        if warning := Preparer(model, 4096).format_warning():
            warned += 1
            print(f"{path.stem}: {warning}")
    print(f"{len(paths) - warned} of {len(paths)} get no warning.")
