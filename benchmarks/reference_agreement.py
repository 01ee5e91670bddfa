"""Do converted models tokenise and answer as Hugging Face's own implementation does?

    python -m benchmarks.reference_agreement REFERENCE_PYTHON

REFERENCE_PYTHON is an interpreter that has torch and transformers. Beside the demo model, tiny
random ones cover what it lacks: Qwen2's biases, Llama 3's rope scaling and SentencePiece.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

TEXTS = [
    "What is the capital of France?",
    "Write a haiku about the sea.",
    "Add 12345 and 678.90, step by step.",
    "def fib(n):\n\tif n < 2:\n        return n  # what's next?",
    "Translate: ¿Dónde está el baño? 潮汐 🌊",
    "List   three\n\n\nplanets; I'll check they're right.",
]
ANSWER_TOKENS = 32


def run_reference(folder):
    import torch
    from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    results = []
    for text in TEXTS:
        chat = [{"role": "user", "content": text}]
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
        prompt = inputs["input_ids"]
        output = model.generate(prompt, max_new_tokens=ANSWER_TOKENS, do_sample=False)
        results.append(
            {"prompt": prompt[0].tolist(), "answer": output[0, prompt.shape[1] :].tolist()}
        )
    print(json.dumps(results))


def agreement(python, folder, quantization):
    from tests.support.logits import Stepper
    from ttft.engine.backends.llama import load_model
    from ttft.engine.chat.template import ChatTemplate
    from ttft.engine.weights.pull import pull

    done = subprocess.run([python, __file__, "--reference", folder], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    model = load_model(pull(str(folder), quantization))
    template = ChatTemplate(model)
    same_prompts = same_answers = same_tokens = tokens = 0
    with Stepper(model) as stepper:
        for text, expected in zip(TEXTS, json.loads(done.stdout), strict=True):
            prompt, answer = expected["prompt"], expected["answer"]
            rendered = template.render([{"role": "user", "content": text}], [], {})
            same_prompts += template.tokenize(rendered) == prompt
            # Fed the reference's answer, so that one difference does not hide all that follow.
            ours = [int(stepper.logits(prompt + answer[:n]).argmax()) for n in range(len(answer))]
            same_answers += ours == answer
            same_tokens += sum(a == b for a, b in zip(ours, answer, strict=True))
            tokens += len(answer)
    return f"{same_prompts}/{len(TEXTS)} | {same_answers}/{len(TEXTS)} | {same_tokens}/{tokens}"


def main(python):
    from benchmarks.servers import demo_folder
    from tests.support.tiny_models import VARIANTS, write_safetensors_model

    print("| Model | Same prompt tokens | Same greedy answers | Same next token |")
    demo = demo_folder()
    for quantization in ("f16", "q8_0"):
        print(f"| SmolLM2, {quantization} | {agreement(python, demo, quantization)} |", flush=True)
    for variant in VARIANTS:
        with tempfile.TemporaryDirectory() as folder:
            write_safetensors_model(Path(folder), variant)
            print(f"| tiny {variant} | {agreement(python, folder, 'f16')} |", flush=True)


if __name__ == "__main__":
    run_reference(sys.argv[2]) if sys.argv[1] == "--reference" else main(sys.argv[1])
