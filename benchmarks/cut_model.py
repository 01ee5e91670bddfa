"""A model with most of its layers taken out, for a machine on which a whole one takes too long.

It writes nonsense. A prompt's cost falls by the same factor at every length, but fixed costs stay.
"""

import gguf

_LAST_LAYERS = 1  # Kept with the first ones, as they turn a state back into a word.


def with_fewer_layers(source, layers, target):
    reader = gguf.GGUFReader(source)
    architecture = reader.fields["general.architecture"].contents()
    count_key = f"{architecture}.block_count"
    count = reader.fields[count_key].contents()
    kept = [*range(layers - _LAST_LAYERS), *range(count - _LAST_LAYERS, count)]
    writer = gguf.GGUFWriter(target, architecture)
    for name, field in reader.fields.items():
        if not name.startswith(("GGUF.", "general.architecture")):
            value = layers if name == count_key else field.contents()
            writer.add_key_value(name, value, *field.types)
    for tensor in reader.tensors:
        name = tensor.name
        if name.startswith("blk."):
            _, layer, rest = name.split(".", 2)
            if int(layer) not in kept:
                continue
            name = f"blk.{kept.index(int(layer))}.{rest}"
        writer.add_tensor(name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target
