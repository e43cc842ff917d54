"""`lightweight-gan` from PyPI on a CPU, with smaller networks and a higher rate. It needs RGB.

Usage: lightweight.py [OPTIONS] DATA.npz SAMPLES.npz SECONDS SEED
"""

import argparse
import itertools
import tempfile
import time
from unittest import mock

import numpy as np
import torch

SAMPLE_COUNT = 500

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--fmap-max", type=int, default=32, help="the package's default is 512")
parser.add_argument("--latent-size", type=int, default=64, help="the package's default is 256")
parser.add_argument("--batch-size", type=int, default=2, help="the package's default is 10")
parser.add_argument(
    "--learning-rate", type=float, default=1e-3, help="the package's default is 2e-4"
)
for name, kind in {"data": str, "samples": str, "seconds": float, "seed": int}.items():
    parser.add_argument(name, type=kind)
options = parser.parse_args()
torch.manual_seed(options.seed)
images = torch.from_numpy(np.load(options.data)["images"]).permute(0, 3, 1, 2)

# The package asserts CUDA on import, and moves every tensor there.
torch.Tensor.cuda = torch.nn.Module.cuda = lambda self, *_: self
with mock.patch("torch.cuda.is_available", return_value=True):
    from lightweight_gan import lightweight_gan


class CpuTorch:
    """The `torch` module, in which every device is the CPU."""

    def __getattr__(self, name):
        return (lambda _: torch.device("cpu")) if name == "device" else getattr(torch, name)


lightweight_gan.torch = CpuTorch()
with tempfile.TemporaryDirectory() as directory:
    trainer = lightweight_gan.Trainer(
        base_dir=directory,
        image_size=images.shape[-1],
        batch_size=options.batch_size,
        latent_dim=options.latent_size,
        lr=options.learning_rate,
        fmap_max=options.fmap_max,
        aug_prob=min(0.5, (1e5 - len(images)) * 3e-6),  # as its `set_data_src` chooses
        use_aim=False,
    )
    trainer.save = trainer.evaluate = lambda *_, **__: None
    trainer.loader = (
        images[torch.randint(len(images), (options.batch_size,))] / 255 for _ in itertools.count()
    )
    deadline = time.monotonic() + options.seconds
    while time.monotonic() < deadline:
        trainer.train()

# Its EMA starts at step 20,000, so a shorter run samples the generator itself.
generator = trainer.GAN.GE if trainer.steps > 20_000 else trainer.GAN.G
with torch.no_grad():
    latents = torch.randn(SAMPLE_COUNT, trainer.latent_dim)
    samples = torch.cat([generator(batch) for batch in latents.split(32)]).clamp(0, 1)
np.savez(options.samples, images=(255 * samples).round().byte().permute(0, 2, 3, 1).numpy())
print(trainer.steps)
