"""A QLoRA fine-tune as people write it, with no word of mmgp. Its argument is a folder to work in."""

import json
import sys

import torch
from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, LlamaConfig, Trainer, TrainingArguments, set_seed

folder = sys.argv[1]
set_seed(0)
sizes = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 4, "num_attention_heads": 8}
AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=8000, **sizes)).save_pretrained(folder)

quantization = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16)
model = AutoModelForCausalLM.from_pretrained(folder, quantization_config=quantization, device_map={"": 0})
model = get_peft_model(prepare_model_for_kbit_training(model), LoraConfig(r=16, target_modules="all-linear"))

texts = [torch.randint(100, (length,)) for length in torch.randint(64, 512, (24,)).tolist()]
arguments = TrainingArguments(
    folder,
    per_device_train_batch_size=1,
    gradient_accumulation_steps=2,
    num_train_epochs=1,
    learning_rate=1e-3,
    optim="paged_adamw_8bit",
    bf16=True,
    logging_steps=1,
    save_strategy="no",
    full_determinism=True,
)
trainer = Trainer(model, arguments, train_dataset=[{"input_ids": text, "labels": text} for text in texts])
trainer.train()
losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
print(json.dumps({"allocator": torch.cuda.get_allocator_backend(), "losses": losses}))
