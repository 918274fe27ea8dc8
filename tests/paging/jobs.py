"""Jobs as people write them, with no word of mmgp. Run as a script, it prints a job's results and mmgp's figures."""

import json
import os
import sys

import torch
from transformers import AutoModelForCausalLM, LlamaConfig, Trainer, TrainingArguments, set_seed

SIZES = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 12, "num_attention_heads": 8}


def llama():
    set_seed(0)
    with torch.device("cuda"):
        return AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=8000, **SIZES))


def train(model, folder, **options):
    texts = [torch.randint(100, (length,)) for length in torch.randint(300, 1000, (8,)).tolist()]
    defaults = {"per_device_train_batch_size": 1, "num_train_epochs": 1, "bf16": True, "save_strategy": "no"}
    arguments = TrainingArguments(folder, logging_steps=1, full_determinism=True, **defaults, **options)
    trainer = Trainer(model, arguments, train_dataset=[{"input_ids": text, "labels": text} for text in texts])
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def fused(folder):
    return train(llama(), folder, optim="adamw_torch_fused", gradient_accumulation_steps=2)


def foreach_with_checkpointing(folder):
    return train(llama(), folder, optim="adamw_torch", gradient_checkpointing=True)


def qlora(folder):
    from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training
    from transformers import BitsAndBytesConfig

    llama().save_pretrained(folder)
    quantization = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16
    )
    model = AutoModelForCausalLM.from_pretrained(folder, quantization_config=quantization, device_map={"": 0})
    model = prepare_model_for_kbit_training(model, use_gradient_checkpointing=False)
    return train(get_peft_model(model, LoraConfig(r=16, target_modules="all-linear")), folder, optim="adamw_8bit")


def compiled(folder):
    torch.use_deterministic_algorithms(True, warn_only=True)
    set_seed(0)
    blocks = [
        torch.nn.Sequential(torch.nn.Linear(2048, 2048), torch.nn.GELU(), torch.nn.LayerNorm(2048)) for _ in range(12)
    ]
    model = torch.nn.Sequential(*blocks).cuda()
    optimizer, run, losses = torch.optim.AdamW(model.parameters()), torch.compile(model), []
    for _ in range(4):
        loss = run(torch.randn(4096, 2048, device="cuda")).sin().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def saved_and_loaded(folder):
    model = llama()
    model.save_pretrained(folder, max_shard_size="200MB")
    expected = {name: each.cpu() for name, each in model.state_dict().items()}
    del model
    found = []
    for load in (lambda: from_folder(folder, device_map="cuda"), lambda: from_folder(folder).to("cuda")):
        model = load()
        assert all(torch.equal(each.cpu(), expected[name]) for name, each in model.state_dict().items())
        prompt = torch.arange(64, device="cuda").view(2, 32)
        found.append(model.generate(prompt, max_new_tokens=8, do_sample=False).tolist())
        del model
    return found


def from_folder(folder, **options):
    return AutoModelForCausalLM.from_pretrained(folder, **options)


def distributed(folder):
    from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

    def shard(model):
        for each in [*model.model.layers, model]:
            fully_shard(each)
        return model

    torch.use_deterministic_algorithms(True)
    torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)
    losses = []
    for wrap in (torch.nn.parallel.DistributedDataParallel, FullyShardedDataParallel, shard):
        model = wrap(llama())
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(3):
            text = torch.randint(100, (1, 512), device="cuda")
            loss = model(text, labels=text).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        del model, optimizer, loss
    torch.distributed.destroy_process_group()
    return losses


def offloaded(folder):
    import mmgp

    torch.use_deterministic_algorithms(True)
    streamed, other = llama().cpu().eval(), llama().eval()
    mmgp.offload.profile(streamed, 2, budgets=100, verboseLevel=0)
    text = torch.arange(512, device="cuda")[None]
    with torch.no_grad():
        return [model(text).logits.sum().item() for model in (streamed, other) * 3]


if __name__ == "__main__":
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    results = globals()[sys.argv[1]](sys.argv[2])
    import mmgp

    fixed = [[each.reason, each.line, each.nbytes] for each in mmgp.paging.fixed()]
    sites = [each["text"] for each in mmgp.allocator.events.events if each["kind"] == "fixed"]
    print(json.dumps({"results": results, "stats": mmgp.allocator.stats(), "fixed": fixed, "sites": sites}))
