"""What a client may ask about the model."""

import math

from gguf import LlamaFileType

from ttft.apis.ollama import ModelCard
from ttft.engine.backends.seam import Model
from ttft.engine.cache_keys import portable_layout_key
from ttft.engine.chat.answer import THOUGHT_CLOSES
from ttft.engine.chat.harmony import is_harmony
from ttft.predict.gguf_header import read_header


def card_of(model: Model, name: str, context_tokens: int) -> ModelCard:
    settings, tensors = read_header(model.path)
    kinds = {each.value: each.name.partition("_")[2] for each in LlamaFileType}
    status, template = model.path.stat(), model.chat_template
    return ModelCard(
        name=name,
        family=str(settings.get("general.architecture")),
        quantization=kinds.get(settings.get("general.file_type", -1), "unknown"),
        parameters=sum(math.prod(each.shape) for each in tensors.values()),
        size_bytes=status.st_size,
        digest=portable_layout_key(model.path),
        modified_unix_s=status.st_mtime,
        context_tokens=context_tokens,
        template=template,
        thinks=is_harmony(template) or any(each in template for each in THOUGHT_CLOSES),
    )
