"""Train a tiny language model on a mixture of Python's library sources and its reference manual.

    python examples/language_model.py run
    python examples/language_model.py run-gpt2 --tokenizer openai-community/gpt2
    torchrun --standalone --nproc-per-node 2 examples/language_model.py run-ddp

Lines of text files are tokenized, mixed, packed and distributed. A run that is stopped goes on from its last
checkpoint, on as many processes as before. It needs the `transformers` extra, for torch and `tokenizers`.
"""

import argparse
import os
import sysconfig
import tempfile
import warnings
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoints
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict

import infeed
from infeed import AUTOTUNE, Dataset

LENGTH, BATCH_SIZE, WIDTH = 64, 16, 48
STEPS, SAVE_EVERY = 80, 20


def small_tokenizer(text):
    """Byte-level BPE: a token for each byte, and 120 merges."""
    tokenizer, letters = Tokenizer(models.BPE()), pre_tokenizers.ByteLevel.alphabet()
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    trainer = trainers.BpeTrainer(vocab_size=len(letters) + 120, initial_alphabet=letters, show_progress=False)
    tokenizer.train_from_iterator([text], trainer)
    return tokenizer


def make_dataset(patterns, weights, tokenizer):
    def tokenize(lines):
        return {"tokens": [each.ids for each in tokenizer.encode_batch([line + "\n" for line in lines])]}

    def corpus(pattern):
        files = Dataset.list_files(pattern, seed=0)
        return files.interleave(infeed.TextLineDataset, num_parallel_calls=AUTOTUNE).filter(bool).repeat()

    return (
        Dataset.sample_from_datasets([corpus(pattern) for pattern in patterns], weights, seed=0)
        .shuffle(2000, seed=0)
        .map(tokenize, AUTOTUNE, batched=True, executor="threads")
        .pack(LENGTH, split=True)
        .batch(BATCH_SIZE)
    )


class Model(nn.Module):
    def __init__(self, vocabulary):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.layer = nn.TransformerEncoderLayer(WIDTH, 1, 2 * WIDTH, dropout=0, batch_first=True)
        self.head = nn.Linear(WIDTH, vocabulary)

    def forward(self, batch):
        """The loss of predicting each next token, and whether that token belongs to the same line."""
        tokens, segments = batch["tokens"], batch["tokens_segment_ids"]
        # A token attends only to the earlier tokens of its own line.
        unseen = ~(segments[:, :, None] == segments[:, None, :]).tril()
        hidden = self.layer(self.tokens(tokens) + self.positions(batch["tokens_positions"]), unseen)
        logits = self.head(hidden[:, :-1])
        losses = nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten(), reduction="none")
        return losses.view(len(tokens), -1), (segments[:, 1:] == segments[:, :-1]) & (segments[:, 1:] > 0)


def train(loader, model, folder, stop_at):
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)

    def parts():
        # Ranks that read different files have different states, and torch's checkpoints keep each one's.
        return {"model": model, "optimizer": get_optimizer_state_dict(model, optimizer), "input": loader}

    # The metadata is written last, so only a complete checkpoint has it.
    if done := max((int(path.parent.name) for path in folder.glob("*/.metadata")), default=0):
        checkpoints.load(saved := parts(), checkpoint_id=folder / str(done))
        set_optimizer_state_dict(model, optimizer, saved["optimizer"])
    parallel = nn.parallel.DistributedDataParallel(model) if ranks > 1 else model

    # The dataset is endless. The range comes first, so that no step is taken and left unused.
    for number, step in zip(range(done + 1, stop_at + 1), loader, strict=False):
        losses, counted = parallel(step.batch)
        counted = counted & step.mask[:, None]
        # The count is of the real rows on all ranks. DDP averages, so `ranks` undoes that.
        loss = (losses * counted).sum() * ranks / (step.count * LENGTH)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if rank == 0 and (number == 1 or number % 10 == 0):
            print(f"step {number}: loss {losses[counted].mean():.4f}")
        if number % SAVE_EVERY == 0:
            checkpoints.save(parts(), checkpoint_id=folder / str(number))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="where checkpoints are saved, and resumed from")
    parser.add_argument("--tokenizer", metavar="NAME_OR_FILE", help="a model on the Hub, or a tokenizer.json")
    parser.add_argument("--stop-at", type=int, default=STEPS, metavar="STEP", help="the last step to train")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    if dist.is_torchelastic_launched():
        dist.init_process_group("nccl" if device == "cuda" else "gloo")

    if name := arguments.tokenizer:
        tokenizer = (Tokenizer.from_file if os.path.isfile(name) else Tokenizer.from_pretrained)(name)
    else:
        tokenizer = small_tokenizer("\n".join(topics.values()))
    torch.manual_seed(0)
    # The model is too small to share out, and the other cores are tokenizing.
    torch.set_num_threads(1)
    model = Model(tokenizer.get_vocab_size()).to(device)

    # A state knows files by name and size, so the manual can be in another folder on each run and rank.
    with tempfile.TemporaryDirectory() as manual:
        for topic, text in topics.items():
            Path(manual, f"{topic}.txt").write_text(text, encoding="utf-8")
        patterns = [Path(sysconfig.get_path("stdlib"), "*.py"), Path(manual, "*.txt")]
        with infeed.distribute(make_dataset(patterns, [0.7, 0.3], tokenizer), device) as loader:
            train(loader, model, arguments.folder, arguments.stop_at)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
