"""Download and read pretrained weights. Each published file is checked against its SHA-256."""

import logging
import zipfile
from dataclasses import dataclass
from hashlib import file_digest
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from ksd_tf.errors import DataError
from ksd_tf.files import get_cache_directory
from ksd_tf.pretrained.torch_file import read_state_dict

log = logging.getLogger(__name__)
type Weights = dict[str, np.ndarray]
HUB_FILE_NAME = "model.safetensors"
URL_TIMEOUT_SECONDS = 10
MAX_TIMEOUT_SECONDS = 86_400  # a socket rejects one of 25 days, which HF_HUB_ETAG_TIMEOUT allows


class DownloadError(DataError):
    """Pretrained weights are not in the cache, and their download failed."""


@dataclass(frozen=True)
class PretrainedWeights:
    """A published weights file.

    Args:
        address: A URL, or a repository on the Hugging Face hub that holds `model.safetensors`.
        sha256: The hexadecimal digest of the file.
    """

    address: str
    sha256: str

    def load(self, file: str | Path | None = None) -> tuple[Weights, str]:
        """Return the arrays and the SHA-256 of this file, or of the user's `file` in its place."""
        return load_weights(self, file)

    def download(self) -> Path:
        """Return the path of the cached file. Only a file that is not cached uses the network.

        Raises:
            DownloadError: The file is not cached, and could not be downloaded.
        """
        import httpx2

        try:
            return self._download_url() if "://" in self.address else self._download_from_hub()
        # hf_xet, the hub's transfer library, raises RuntimeError.
        except (
            OSError,
            ValueError,
            OverflowError,
            RuntimeError,
            httpx2.HTTPError,
            httpx2.InvalidURL,
        ) as error:
            reason = " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__
            raise DownloadError(
                f"Could not download {self.address}: {reason}. Check the network or proxy."
            ) from None

    def _download_url(self) -> Path:
        import pooch

        downloader = pooch.HTTPDownloader(
            progressbar=log.isEnabledFor(logging.INFO), timeout=URL_TIMEOUT_SECONDS
        )
        directory = get_cache_directory("weights")
        return Path(pooch.retrieve(self.address, self.sha256, None, directory, None, downloader))

    def _download_from_hub(self) -> Path:
        import huggingface_hub as hub

        if isinstance(cached := hub.try_to_load_from_cache(self.address, HUB_FILE_NAME), str):
            return Path(cached)
        # Without a network, hf_hub_download retries for over 20 seconds. This request does not.
        url = hub.hf_hub_url(self.address, HUB_FILE_NAME)
        timeout = min(hub.constants.HF_HUB_ETAG_TIMEOUT, MAX_TIMEOUT_SECONDS)
        size = hub.get_hf_file_metadata(url, timeout=timeout).size or 0
        log.info(f"Downloading {self.address} ({size / 1e6:.0f} MB), once.")
        return Path(hub.hf_hub_download(self.address, HUB_FILE_NAME))


RESNET18 = PretrainedWeights(
    "timm/resnet18.a1_in1k", "80c49dee3da4822c009c5a7fe591e9223c5a2cfcf95a4067ca4dfb5a7b89c612"
)
DINOV2 = PretrainedWeights(
    "facebook/dinov2-small", "ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1"
)
INCEPTION_2015 = PretrainedWeights(
    "https://github.com/mseitzer/pytorch-fid/releases/download/fid_weights/"
    "pt_inception-2015-12-05-6726825d.pth",
    "6726825d0af5f729cebd5821db510b11b1cfad8faad88a03f1befd49fb9129b2",
)
VGG16 = PretrainedWeights(
    "timm/vgg16.tv_in1k", "57b026918159a6bf9faf8405c3a551903768e7138989d9c6224a14227203fad8"
)
LPIPS_HEADS = PretrainedWeights(
    "https://raw.githubusercontent.com/richzhang/PerceptualSimilarity/master/"
    "lpips/weights/v0.1/vgg.pth",
    "a78928a0af1e5f0fcb1f3b9e8f8c3a2a5a3de244d830ad5c1feddc79b8432868",
)


def load_weights(
    published: PretrainedWeights | None, file: str | Path | None = None
) -> tuple[Weights, str]:
    """Read the user's `file` if there is one, and otherwise download and read `published`.

    Args:
        published: The default weights, or None if there are none.
        file: A `.safetensors` or `.npz` file, or a copy of the published file.

    Returns:
        The arrays by name, and the SHA-256 of the file.

    Raises:
        DownloadError: The download failed.
        DataError: The file is corrupt, or has an unsupported format.
    """
    if file:
        path = Path(file).expanduser()
    else:
        assert published
        path = published.download()
    with path.open("rb") as stream:
        digest = file_digest(stream, "sha256").hexdigest()
    if published and digest == published.sha256:
        if published.address.endswith(".pth"):
            return read_state_dict(path), digest
    elif published and not file:
        raise DataError(
            f"{path.resolve()} does not have the SHA-256 of {published.address}. "
            "Delete it and retry."
        )
    try:
        if path.suffix.lower() == ".npz":
            with np.load(path, allow_pickle=False) as arrays:
                return dict(arrays), digest
        return safetensors.numpy.load_file(path), digest
    except safetensors.SafetensorError, ValueError, TypeError, EOFError, zipfile.BadZipFile:
        raise DataError(
            f"{path} is not a .safetensors or .npz file of float weights, nor the published "
            "file. Other pickles are never opened."
        ) from None
