# CelebA at 64 px, for 50,000 steps. --dataset can name its zip or directory.
# It has not been run in full. Use: ksd-tf compare --config FILE
preset: celeba
steps: 50000
losses: [ksd_uniform, ksd_normal, mmd_delta, mmd_repulsive, wasserstein, vanilla]
seeds: 3
features: inception
count: 50000
