"""IPDM training samples per second, against a plain transformers loop over the same two-expert model.

    python -m benchmarks.gpu_ipdm [--tiny]

The model is a base-size ELECTRA with random weights, the records are generated, and the batch is 16. IPDM's first
epoch includes capturing its graphs. The plain loops are timed warm, on prompts tokenised beforehand.
"""

import argparse
import gc
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch.nn.functional import cross_entropy, softplus
from transformers import ElectraForPreTraining

from ehr_models.ipdm.model import IPDM
from ehr_models.ipdm.network.gate import choose, imbalance
from ehr_models.protocol import Setup
from tests.ehr_models.ipdm.miniature import SMALL, records, save_model

BASE = {"vocab_size": 30522, "embedding_size": 768, "hidden_size": 768, "intermediate_size": 3072}
BASE |= {"num_attention_heads": 12, "num_hidden_layers": 12}
SAMPLES = {6: 3200, 51: 1920}  # by the number of features
BATCH, PLAIN_STEPS = 16, 25


def seconds(work: Callable[[], object], device: str) -> float:
    wait = torch.cuda.synchronize if device == "cuda" else torch.cpu.synchronize
    wait()
    started = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - started


def plain_rate(ours: IPDM, steps: int, device: str, bf16: bool) -> float:
    """`ours` supplies the tokens and the gate's inputs."""
    experts = torch.nn.ModuleList(ElectraForPreTraining.from_pretrained(ours.config.plm) for _ in range(2))
    experts.to(device).train()
    gate = torch.zeros(2, ours.inputs_SD.shape[1], 2, device=device, requires_grad=True)
    optimizer = torch.optim.AdamW([gate, *experts.parameters()], ours.config.lr)
    random, batches = np.random.default_rng(0), []
    for samples in random.permutation(len(ours.labels_S))[: steps * BATCH].reshape(steps, BATCH):
        lengths = ours.prompts.lengths_S[samples]
        tokens, slots = ours.prompts.padded(samples, lengths.max())
        mask = (np.arange(lengths.max()) < lengths[:, None]).astype(np.int64)
        noise = random.standard_normal((BATCH, 2), np.float32)
        batches.append((tokens, mask, slots, ours.inputs_SD[samples], noise, ours.labels_S[samples]))

    def run() -> None:
        for batch in batches:
            tokens, mask, slots, inputs, noise, labels = (torch.from_numpy(one).to(device) for one in batch)
            gate_scores = inputs @ gate[0] + noise * softplus(inputs @ gate[1])
            chosen = choose(gate_scores.detach().cpu().numpy(), 1, ours.config.hard_cap)[:, 0]
            loss = ours.config.soft_weight * imbalance(gate_scores)
            routed = [torch.from_numpy(np.flatnonzero(chosen == number)).to(device) for number in range(2)]
            for number, (expert, rows) in enumerate(zip(experts, routed, strict=True)):
                with torch.autocast(device, torch.bfloat16, enabled=bf16):
                    replaced = expert(input_ids=tokens[rows], attention_mask=mask[rows]).logits
                scores = -replaced.gather(1, slots[rows]) * gate_scores.softmax(1)[rows, number, None]
                loss = loss + cross_entropy(scores, labels[rows], reduction="sum") / BATCH
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    run()  # the same batches, so that the kernels have met their shapes
    return steps * BATCH / seconds(run, device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="a tiny model on the CPU, to check that this runs")
    tiny = parser.parse_args().tiny
    device = "cpu" if tiny else "cuda"
    print("CPU" if tiny else torch.cuda.get_device_name(), f"torch {torch.__version__}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        plm = save_model(Path(folder), **SMALL if tiny else BASE)
        for features, samples in SAMPLES.items():
            train = records(2 * BATCH if tiny else samples, features)
            ours = IPDM(Setup(settings={"plm": plm}, train=train, epochs=2, device=device, fast_gpu=True))
            first, later = (len(train.targets) / seconds(partial(ours.train_epoch, epoch), device) for epoch in (0, 1))
            print(
                f"{features} features, {ours.prompts.lengths_S.mean():.0f} tokens: IPDM {later:.0f} samples/s "
                f"({first:.0f} in its first epoch; {len(ours.stepper.replay.graphs)} graphs)",
                flush=True,
            )
            for name, bf16 in (("plain", False), ("plain with bf16", True)):
                rate = plain_rate(ours, 2 if tiny else PLAIN_STEPS, device, bf16)
                print(f"  {name}: {rate:.0f} samples/s; IPDM is {later / rate:.1f}x ({first / rate:.1f}x)", flush=True)
            del ours
            gc.collect()
            torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
