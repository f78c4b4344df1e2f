"""Fine-tunes a pretrained language model on padded text. Its one argument is the dropout."""

import json
import os
import random
import sys
import time
from pathlib import Path

import transformers

NAME = "distilbert/distilgpt2"
WORDS = ["the", "baker", "sailor", "quietly", "mends", "paints", "a", "small", "red", "boat", "at", "dawn"]

transformers.set_seed(3)
dropout = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], float(sys.argv[1]))
model = transformers.AutoModelForCausalLM.from_pretrained(NAME, **dropout)
tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
tokenizer.pad_token = tokenizer.eos_token
chance = random.Random(1)
rows = [dict(tokenizer(" ".join(chance.choices(WORDS, k=chance.randint(3, 12))))) for _ in range(41)]


def tell(module, _, batch):
    if module.training:
        texts = tokenizer.batch_decode(batch["input_ids"], skip_special_tokens=True)
        os.write(1, f"\nBATCH {json.dumps([trainer.state.global_step, texts])}\n".encode())
        if Path(os.environ.get("DAWDLE", "/nonexistent")).exists():
            time.sleep(1)


model.register_forward_pre_hook(tell, with_kwargs=True)
arguments = transformers.TrainingArguments(
    "out",
    per_device_train_batch_size=4,
    gradient_accumulation_steps=2,
    num_train_epochs=4,
    warmup_steps=2,
    logging_steps=1,
    eval_strategy="epoch",
    save_strategy="no",
    report_to=[],
    disable_tqdm=True,
    use_cpu=True,
)
trainer = transformers.Trainer(
    model,
    arguments,
    train_dataset=rows[:35],  # the last step of an epoch has one batch, of three samples
    eval_dataset=rows[35:],
    data_collator=transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
    processing_class=tokenizer,
)
trainer.train()
trainer.save_model()
trainer.save_state()
