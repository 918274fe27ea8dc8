"""Says which allocator this process has. With an argument, it starts its workers in that way itself."""

import os
import sys

import torch


def report(*unused):
    torch.empty(3 << 20, dtype=torch.uint8, device="cuda")
    limit = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() >> 20
    os.write(1, f"worker {torch.cuda.get_allocator_backend()} {limit}\n".encode())


def fit_with_lightning():
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def training_step(self, batch):
            report()
            return self.layer(batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_steps=1, **quiet)
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(2, 1)))


if __name__ == "__main__":
    if sys.argv[1:] == ["lightning"]:
        fit_with_lightning()
    elif sys.argv[1:]:
        torch.multiprocessing.start_processes(report, nprocs=2, start_method=sys.argv[1])
    else:
        report()
