# Mini-ImageNet at 64 px. Pass its directory with --dataset.
# It has not been run in full. Use: ksd-tf compare --config FILE
preset: mini_imagenet
dataset: ./mini-imagenet
losses: [ksd_uniform, ksd_normal, mmd_delta, mmd_repulsive, wasserstein, vanilla]
seeds: 3
features: inception
count: 50000
