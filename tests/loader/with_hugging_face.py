"""Run by torchrun on two ranks: accelerate and transformers.Trainer, each with a Loader and with a DataLoader."""

import sys

import pytest
import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader, RandomSampler
from transformers import Trainer, TrainingArguments

from preprocessors import Loader
from tests.pictures import evaluation, train

dataset, out = sys.argv[1:]
accelerator = Accelerator(cpu=True, gradient_accumulation_steps=4)
assert accelerator.num_processes == 2


def steps_of(loader, ids):
    """Each step's rows on all ranks, and whether gradients were synced."""
    model, steps = accelerator.prepare(torch.nn.Linear(1, 1)), []
    for batch in (loader := accelerator.prepare(loader)):
        with accelerator.accumulate(model):
            accelerator.backward(model(ids(batch)[:, None].float()).sum())
        steps.append((accelerator.gather_for_metrics(ids(batch)).tolist(), accelerator.sync_gradients))
    assert len(steps) == len(loader)
    return steps


def row_ids(batch):
    return batch["row_id"]


for options in {"batch_size": 4}, {"batch_size": 4, "drop_last": True}, {"batch_size": 1}, {"batch_size": 64}:
    assert steps_of(Loader(dataset, train(4), **options), row_ids) == steps_of(DataLoader(range(41), **options), abs)
for distributed in None, True:
    rows, synced = zip(
        *steps_of(Loader(dataset, batch_size=4, shuffle=True, distributed=distributed), row_ids), strict=True
    )
    assert sorted(row for step in rows for row in step) == list(range(41))
    assert synced == (False, False, False, True, False, True)
in_buckets = accelerator.prepare(Loader(dataset, batch_size=4, shuffle=True, buckets=[(6, 8), (7, 8)]))
assert accelerator.gather(torch.tensor([len(list(in_buckets))])).tolist() == [len(in_buckets)] * 2

unprepared = Loader(dataset, batch_size=4, distributed=True)
assert accelerator.gather(torch.tensor([sum(len(row_ids(batch)) for batch in unprepared)])).sum() == 41
with pytest.raises(ValueError, match="distributed=True"):
    list(Loader(dataset, batch_size=4))
with pytest.raises(ValueError, match="distributed=False"):
    accelerator.prepare(Loader(dataset, batch_size=4, sampler=RandomSampler(range(41))))

loader = accelerator.prepare(Loader(dataset, train(4), batch_size=4, shuffle=True))
whole = [batch["image"] for batch in loader]
loader.set_epoch(0)
rest = [batch["image"] for batch in accelerator.skip_first_batches(loader, 2)]
assert torch.equal(torch.cat(rest), torch.cat(whole[2:])) and loader.stats()["batches"] == 6 + 4
accelerator.save_state(f"{out}/state")


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.seen = torch.nn.Linear(48, 3), []

    def forward(self, pixel_values, labels):
        self.seen += [pixel_values] * self.training
        logits = self.layer(pixel_values.flatten(1))
        return {"loss": torch.nn.functional.cross_entropy(logits, labels % 3), "logits": logits}


def collate(rows):
    return {
        "pixel_values": torch.stack([r["image"] for r in rows]),
        "labels": torch.tensor([r["row_id"] for r in rows]),
    }


class WithLoaders(Trainer):
    def get_train_dataloader(self):
        return Loader(dataset, train(4), batch_size=4, shuffle=True, collate_fn=collate)

    def get_eval_dataloader(self, eval_dataset=None):
        return Loader(dataset, evaluation(4), batch_size=8, collate_fn=collate)


def fit(checkpoint=None):
    torch.manual_seed(0)
    options = {"num_train_epochs": 3, "gradient_accumulation_steps": 2, "save_steps": 1, "disable_tqdm": True}
    arguments = TrainingArguments(out, use_cpu=True, ddp_backend="gloo", report_to=[], **options)
    trainer = WithLoaders(Model(), arguments, compute_metrics=lambda found: {"rows": found.label_ids.tolist()})
    trainer.train(checkpoint)
    return trainer


unbroken = fit()
assert unbroken.evaluate()["eval_rows"] == list(range(41)) and len(unbroken.model.seen) == 18
for step in 4, 6:  # in the second epoch, and at its end
    resumed = fit(f"{out}/checkpoint-{step}").model
    assert torch.equal(torch.cat(resumed.seen), torch.cat(unbroken.model.seen[2 * step :]))
    torch.testing.assert_close(resumed.layer.weight, unbroken.model.layer.weight)
print("Both ranks are done." * accelerator.is_main_process)
