# Wang, Sun and Halgamuge (ICLR 2019), whose set-up the KSD-GAN supplement follows.
paper: &paper
  architecture: dcgan
  width: 64
  latent_size: 128
  outputs: 16
  spectral_norm: operator
  gain: 64.0
  batch_size: 64
  n_critic: 1
  generator_rate: 2.0e-4
  discriminator_rate: 5.0e-4
  beta_1: 0.5
  beta_2: 0.999
  hold_out: false
  augment: false
  mirror: false
  steps: 100000

celeba:
  <<: *paper
  dataset: celeb_a
  resolution: 64
  crop: 1.0 # the central 178 x 178 pixels of the aligned 178 x 218 images
  discriminator_rate: 1.0e-4
  steps: 200000

mini_imagenet:
  <<: *paper
  resolution: 64
  crop: 1.0
  split: all # its splits divide the 100 classes, not the images of a class

# StyleGAN2's published recipe, with the stabilizers and the warm start of `cpu_patch`.
# Settings that a preset leaves out, such as `width` here, come from automatic.py.
gpu:
  architecture: style
  latent_size: 128
  outputs: 16
  gain: 64.0 # for the other architectures; `style` has its own
  barrier: 0.25
  logit: 0.5
  batch_size: 32
  simultaneous: true
  feature_discriminator: auto
  reconstruction: 1.0
  augment_policy: full
  steps: 100000

cpu: &cpu
  architecture: compact
  width: 32
  latent_size: 64
  outputs: 64
  spectral_norm: kernel
  gain: 8.0
  barrier: 0.25
  batch_size: 16
  n_critic: 1
  simultaneous: true
  generator_rate: 5.0e-4
  discriminator_rate: 1.0e-3
  beta_1: 0.5
  beta_2: 0.999
  max_minutes: 10

# `cpu` stops improving after about 50,000 steps. These networks are slower, and go further.
cpu_long:
  <<: *cpu
  width: 64
  latent_size: 32
  gain: 4.0
  max_minutes: 120

# For images larger than 32 px.
cpu_patch: &cpu_patch
  architecture: mixture
  outputs: 16
  spectral_norm: kernel
  feature_discriminator: auto
  barrier: 0.25
  logit: 0.5
  reconstruction: 1.0
  batch_size: 8
  simultaneous: true
  generator_rate: 2.0e-3
  discriminator_rate: 2.0e-3
  beta_1: 0.5
  beta_2: 0.99
  max_minutes: 10

# For graphics with regions of one color, such as icons and sprites.
cpu_palette:
  <<: *cpu_patch
  architecture: palette

# For 16 px images, such as `digits`.
tiny:
  <<: *cpu
  augment: false # a minute is too short for it to pay
  max_minutes: 1
