"""A real model on the CPU, converted and stock: an answer, the perplexity, and decode beside prefill.

It downloads HuggingFaceTB/SmolLM2-135M-Instruct. The text is the start of Python's own help topics.
"""

import math
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from vyre_py.torch import make_invariant

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"

torch.set_grad_enabled(False)
tokenizer = AutoTokenizer.from_pretrained(NAME)
models = {
    "vyre": make_invariant(AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.bfloat16)),
    "stock, bf16": AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.bfloat16),
    "stock, f32": AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32),
}
texts = [topics[name] for name in ("objects", "execmodel", "exceptions", "import")]
passages = [tokenizer(text, return_tensors="pt").input_ids[:, :256] for text in texts]
chat = [{"role": "user", "content": "Why is the sky blue?"}]
prompt = tokenizer.apply_chat_template(
    chat, add_generation_prompt=True, return_tensors="pt", return_dict=True
)

for name, model in models.items():
    perplexity = math.exp(sum(model(ids, labels=ids).loss.item() for ids in passages) / len(passages))
    out = model.generate(
        **prompt, max_new_tokens=32, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    decoded = torch.cat(out.logits)
    prefilled = model(out.sequences[:, :-1], logits_to_keep=len(decoded)).logits[0]
    share = (decoded != prefilled).float().mean()
    print(f"{name}: perplexity {perplexity:.3f}; {share:.1%} of the logits differ between decode and prefill")
    print("   ", tokenizer.decode(out.sequences[0, -len(decoded) :]), flush=True)
