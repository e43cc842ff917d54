"""How often an independent classifier agrees with the class that was requested from a run."""

import argparse

from sklearn.neural_network import MLPClassifier

from benchmarks.common import print_target_result
from ksd_tf.inference.trained_model import TrainedModel, load_run_dataset
from ksd_tf.runs.run import Run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Run.open, help="a conditional run on MNIST")
    run = parser.parse_args().run
    splits = (*load_run_dataset(run, None, "")[0].split(), TrainedModel(run).samples(2000))
    train, validation, fake = (
        (x[:].reshape(len(x), -1).astype("f4") / 255, x.labels) for x in splits
    )
    classifier = MLPClassifier((256,), max_iter=8, random_state=0).fit(*train)
    agreement = classifier.score(*fake)
    figures = f"{agreement:.1%}, and {classifier.score(*validation):.1%} on validation images"
    print_target_result("95% agreement with the requested class", figures, agreement >= 0.95)


if __name__ == "__main__":
    main()
