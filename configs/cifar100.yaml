# CIFAR-100 with the paper's networks.
# Checked for a few steps only; not run in full. Use: ksd-tf compare --config FILE
preset: paper
dataset: cifar100
losses: [ksd_uniform, ksd_normal, mmd_delta, mmd_repulsive, wasserstein, vanilla]
seeds: 3
features: inception
count: 50000
