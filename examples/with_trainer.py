"""Hugging Face Trainer: run it again, and it goes on with the next row.

python examples/with_trainer.py runs/trainer --steps 30
torchrun --standalone --nproc-per-node 2 examples/with_trainer.py runs/trainer
"""

import argparse
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
import transformers

import rayloader as rl
from rayloader.huggingface import TrainerMixin

GLOBAL_BATCH = 32


class Trainer(TrainerMixin, transformers.Trainer):
    pass


def sentences() -> rl.Dataset:
    """Token rows of uneven length, labelled by their first token."""
    rng = np.random.default_rng(0)
    rows = [rng.integers(1, 9, length).tolist() for length in rng.integers(2, 16, 1_000)]
    return rl.from_arrow(pa.table({"input_ids": rows, "labels": [row[0] % 2 for row in rows]}))


def accuracy(results: transformers.EvalPrediction) -> dict[str, float]:
    return {"accuracy": (results.predictions.argmax(1) == results.label_ids).mean()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="for the checkpoints")
    parser.add_argument("--steps", type=int, default=75, help="stop at this step")
    options = parser.parse_args()

    args = transformers.TrainingArguments(
        str(options.folder),
        max_steps=options.steps,
        save_steps=10,
        save_total_limit=2,
        learning_rate=0.01,
        lr_scheduler_type="constant",
        report_to="none",
        use_cpu=not torch.cuda.is_available(),  # without it, CPU processes train apart
    )
    settings = {
        "batch_size": GLOBAL_BATCH // args.world_size,
        "collate_fn": rl.PadCollate(),
        "distributed": True,
        "device": args.device,
    }
    train_rows, val_rows = sentences().split([0.8, 0.2])
    transformers.set_seed(0)
    config = transformers.BertConfig(
        vocab_size=9,
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    model = transformers.BertForSequenceClassification(config)

    with (
        rl.DataLoader(train_rows, shuffle=True, **settings) as train,
        rl.DataLoader(val_rows, **settings) as val,
    ):
        trainer = Trainer(
            model, args, train_dataset=train, eval_dataset=val, compute_metrics=accuracy
        )
        trainer.train(resume_from_checkpoint=any(options.folder.glob("checkpoint-*")))
        score = trainer.evaluate()["eval_accuracy"]
    trainer.accelerator.print(f"this rank trained on {train.stats().rows:,} rows")
    trainer.accelerator.print(f"at epoch {train.epoch} step {train.step}, accuracy {score:.3f}")
    trainer.accelerator.end_training()


if __name__ == "__main__":
    main()
