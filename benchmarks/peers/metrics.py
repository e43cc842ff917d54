"""torch-fidelity's network and pytorch-fid's distance, timed. Prints JSON."""

import json
import sys
import time
from unittest import mock

import numpy as np
import torch
from pytorch_fid.fid_score import calculate_frechet_distance
from scipy import linalg
from torch_fidelity.feature_extractor_inceptionv3 import FeatureExtractorInceptionV3

inputs = np.load(sys.argv[1])
# Speed does not depend on the weights' values, so none are loaded.
with mock.patch("torch.load"), mock.patch.object(torch.nn.Module, "load_state_dict"):
    network = FeatureExtractorInceptionV3("inception", ["2048"], sys.argv[1]).eval()
images, rates = torch.from_numpy(inputs["images"]).permute(0, 3, 1, 2).contiguous(), []
with torch.no_grad():
    for batch_size in (8, 8, 64):  # the first warms up, and the last is its default
        start = time.perf_counter()
        for batch in images.split(batch_size):
            network(batch)
        rates.append(len(images) / (time.perf_counter() - start))

original_sqrtm = linalg.sqrtm
linalg.sqrtm = lambda matrix, disp=True: (
    original_sqrtm(matrix) if disp else (original_sqrtm(matrix), 0)
)  # SciPy dropped disp
start = time.perf_counter()
a, b = inputs["a"], inputs["b"]
value = calculate_frechet_distance(a.mean(0), np.cov(a.T), b.mean(0), np.cov(b.T))
print(
    json.dumps(
        {"rate": max(rates), "frechet": float(value), "seconds": time.perf_counter() - start}
    )
)
