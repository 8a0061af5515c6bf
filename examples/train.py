"""Convert an HDF5 file of (n, height, width, channels) images and labels, and train on it.

python examples/train.py FILE.h5 IMAGES LABELS STORE.zarr [EPOCHS]
"""

import sys

import torch
from torch import nn

import arraystore as ars


def prepare(batch, rng):
    """Runs on the loader's threads: scale, put channels first, and add a little noise."""
    images = batch["x"].transpose(0, 3, 1, 2).astype("f4") / 128 - 1
    return {
        "x": images + rng.normal(0, 0.02, images.shape).astype("f4"),
        "y": batch["y"].astype("i8"),
    }


def accuracy(model, dataset):
    with torch.no_grad():
        loader = ars.Loader(dataset, 256, transform=prepare, to="torch")
        right = sum((model(b["x"]).argmax(1) == b["y"].ravel()).sum().item() for b in loader)
    return right / len(dataset)


def train(source, images, labels, dest, epochs=20):
    store = ars.convert(source, dest, include=[images, labels])  # at once, if it is done already
    data = ars.Dataset({"x": store[images], "y": store[labels]})
    training, validation, test = data.split(0.8, 0.1, 0.1, seed=0)

    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(store[images].shape[3], 16, 3, 2, 1), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, 2, 1), nn.ReLU()),
        *(nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(512, int(store[labels][...].max()) + 1)),
    )
    optimiser = torch.optim.Adam(model.parameters(), 5e-3)
    loader = ars.Loader(training, 16, shuffle=True, seed=0, transform=prepare, to="torch")
    losses = []
    for epoch in range(epochs):
        total = 0.0
        for batch in loader:
            loss = nn.functional.cross_entropy(model(batch["x"]), batch["y"].ravel())
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            total += loss.item()
        losses.append(total / len(loader))
        print(
            f"epoch {epoch}: loss {losses[-1]:.3f}, validation {accuracy(model, validation):.0%}, "
            f"waiting for data {loader.wait_fraction:.0%}"
        )
    print(f"test accuracy {accuracy(model, test):.0%}")
    return losses


if __name__ == "__main__":
    train(*sys.argv[1:5], *map(int, sys.argv[5:]))
