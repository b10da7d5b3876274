"""A tiny language model that learns to count, in Hugging Face's Trainer. Nothing is downloaded.

ssp-run -n 4 examples/train_trainer.py runs --steps 40
ssp-run -n 4 examples/train_trainer.py runs --steps 80 --resume
"""

import argparse

import torch
from transformers import GPT2Config, GPT2LMHeadModel, TrainingArguments

from ssp_coll.torch.transformers import WeakTrainer

TOKENS, LENGTH = 32, 8


def counting(firsts):
    runs = (firsts[:, None] + torch.arange(LENGTH)) % TOKENS
    return [{"input_ids": run, "labels": run} for run in runs]


def main(argv=None):
    parser = argparse.ArgumentParser(description="Trainer on stale updates.")
    parser.add_argument("folder", help="for the checkpoints")
    parser.add_argument("--staleness", type=int, default=2)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--resume", action="store_true")
    args = parser.parse_args(argv)

    if not torch.distributed.is_initialized():
        torch.distributed.init_process_group("ssp")  # or the Trainer's own calls use Gloo or NCCL
    config = GPT2Config(
        vocab_size=TOKENS, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    trainer = WeakTrainer(
        GPT2LMHeadModel(config),
        TrainingArguments(
            args.folder,
            use_cpu=not torch.cuda.is_available(),
            max_steps=args.steps,
            learning_rate=0.01,
            adam_beta1=0.6,
            adam_beta2=0.9,
            eval_strategy="steps",
            eval_steps=20,
            save_steps=10,
            disable_tqdm=True,
        ),
        train_dataset=counting(torch.arange(1024)),
        eval_dataset=counting(torch.arange(TOKENS)),
        staleness=args.staleness,
    )
    trainer.train(resume_from_checkpoint=args.resume)
    return trainer


if __name__ == "__main__":
    main()
