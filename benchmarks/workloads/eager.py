"""The paper's probe, CRNN and VLM steps in careful eager PyTorch.

Batches are already on the device and are not augmented, lengths stay on the host, and AdamW is fused.
"""

from itertools import cycle

import torch
import torch.nn.functional as F
from torch import nn

import htrkit
from benchmarks.step.reference_models import Encoder, ReferenceOptimizer, Transformer, pad_batch
from benchmarks.step.worker import DEVICE, DTYPE
from htrkit.data.batch import read_batch
from htrkit.data.line_transform import LineTransform
from htrkit.data.tokenization import encode_texts, train_tokenizer
from htrkit.models.encoder import SIZES
from htrkit.tasks.vlm_settings import resolve_language_model_settings
from htrkit.text.charset import ASCII_94, fold_to_ascii
from htrkit.training.schedule import OptimizerSettings

BATCH_COUNT = 8
CLASS_COUNT = len(ASCII_94) + 1


def encode_characters(texts):
    return [[ASCII_94.index(symbol) for symbol in fold_to_ascii(text)] for text in texts]


def load_batches(data, batch_size, encode):
    """Return (strips [lines, 256, 256], padded targets [lines, length], target lengths on the host) per batch."""
    dataset, batches = htrkit.Dataset(data), []
    for indices in dataset.get_split_indices("train", True)[: BATCH_COUNT * batch_size].reshape(-1, batch_size):
        strips = pad_batch(read_batch(dataset, indices, LineTransform(canvas=True))).strips
        sequences = [
            torch.tensor(sequence, dtype=torch.long) for sequence in encode(dataset.read_strings("text", indices))
        ]
        targets = nn.utils.rnn.pad_sequence(sequences, batch_first=True, padding_value=-100)
        batches.append((strips.to(DEVICE), targets.to(DEVICE), [len(sequence) for sequence in sequences]))
    return batches


def run_steps(model, compute_loss, batches, on_step):
    optimizer = ReferenceOptimizer(model.to(DEVICE), OptimizerSettings(clip=1.0), fused=True)
    for inputs, targets, lengths in cycle(batches):
        on_step(len(lengths))
        with torch.autocast(DEVICE.type, DTYPE, enabled=torch.float32 != DTYPE):
            loss = compute_loss(inputs, targets, lengths)
        loss.backward()
        optimizer(1e-5, 0)


class LstmHead(nn.Module):
    def __init__(self, width, layer_count, dropout):
        super().__init__()
        self.lstm = nn.LSTM(width, 256, layer_count, dropout=dropout, bidirectional=True)
        self.output = nn.Linear(512, CLASS_COUNT)

    def forward(self, frames, targets, lengths):
        log_probs = self.output(self.lstm(frames)[0]).float().log_softmax(2)
        return F.ctc_loss(
            log_probs, targets, [len(frames)] * len(lengths), lengths, CLASS_COUNT - 1, zero_infinity=True
        )


def run_probe(data, size, on_step, **_):
    width = SIZES[size].width
    batches = [
        (torch.randn(256, 64, width, device=DEVICE, dtype=DTYPE), targets, lengths)
        for _, targets, lengths in load_batches(data, 64, encode_characters)
    ]
    head = LstmHead(width, 1, 0.0)
    run_steps(head, head, batches, on_step)


def run_crnn(data, size, on_step, **_):
    layers = nn.Sequential()
    for index, pool_size in enumerate([(2, 2), (2, 2), (1, 2), None, None]):
        channels = 16 * (index + 1)
        layers.extend([nn.Dropout(0.2)] if index >= 2 else [])
        layers.extend([nn.Conv2d(16 * index or 1, channels, 3, padding=1, bias=False), nn.BatchNorm2d(channels)])
        layers.extend([nn.LeakyReLU(), *([nn.MaxPool2d(pool_size)] if pool_size else [])])
    head = LstmHead(640, 5, 0.5)

    def compute_loss(strips, targets, lengths):
        images = (strips.view(len(strips), 1, -1, 64) / 255).contiguous(memory_format=torch.channels_last)
        return head(layers(images).permute(2, 0, 3, 1).flatten(2), targets, lengths)

    model = nn.ModuleList([layers.to(memory_format=torch.channels_last), head])
    run_steps(model, compute_loss, load_batches(data, 32, encode_characters), on_step)


def run_vlm(data, size, on_step, **_):
    """Stage 2: the encoder is frozen, and the projector and the language model train."""
    settings = resolve_language_model_settings(size).language
    tokenizer = train_tokenizer((line.text or "" for line in htrkit.Dataset(data)), settings.vocabulary)
    encoder, width = Encoder(SIZES[size]).requires_grad_(False).to(DEVICE), settings.width
    projector = nn.Sequential(nn.Linear(SIZES[size].width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
    embedding, transformer = nn.Embedding(settings.vocabulary, width), Transformer(settings, causal=True)

    def compute_loss(strips, targets, lengths):
        with torch.no_grad():
            features = encoder(strips)
        inputs = torch.cat([projector(features), embedding(F.pad(targets[:, :-1].clamp(min=0), (1, 0)))], 1)
        logits = F.linear(transformer(inputs)[:, features.shape[1] :], embedding.weight)
        return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())

    batches = load_batches(data, 32, lambda texts: encode_texts(tokenizer, texts))
    run_steps(nn.ModuleList([projector, embedding, transformer]), compute_loss, batches, on_step)
