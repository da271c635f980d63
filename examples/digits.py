"""A BytePS program with its import changed: a small convolutional net learns scikit-learn's handwritten digits.

phalanx run --nproc 4 --servers 1 examples/digits.py
"""

import argparse

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import cross_entropy

import phalanx.ps as bps

BATCH_SIZE, TEST_SIZE = 64, 360


def digits():
    """Returns the training set and the test set, each as 8 x 8 images and their labels."""
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    images, labels = images[order].float().view(-1, 1, 8, 8) / 16, labels[order]
    return (images[TEST_SIZE:], labels[TEST_SIZE:]), (images[:TEST_SIZE], labels[:TEST_SIZE])


def batches(images, labels, epoch):
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(epoch))
    return [(images[batch], labels[batch]) for batch in order.split(BATCH_SIZE) if len(batch) == BATCH_SIZE]


def net(dropout):
    features = nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 32, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()
    return nn.Sequential(*features, nn.Linear(288, 64), nn.ReLU(), nn.Dropout(dropout), nn.Linear(64, 10))


def average(value, name):
    return bps.push_pull(torch.tensor(value), name=name).item()


def train(epochs=10, dropout=0.25):
    bps.init()
    device = torch.device("cuda", bps.local_rank() % torch.cuda.device_count()) if torch.cuda.is_available() else "cpu"
    torch.manual_seed(bps.rank())
    model = net(dropout).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    optimizer = bps.DistributedOptimizer(optimizer, named_parameters=model.named_parameters())
    bps.broadcast_parameters(model.state_dict(), root_rank=0)
    bps.broadcast_optimizer_state(optimizer, root_rank=0)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)

    training, test = digits()
    shard = slice(bps.rank(), None, bps.size())
    for epoch in range(epochs):
        model.train()
        for images, labels in batches(*training, epoch):
            optimizer.zero_grad()
            cross_entropy(model(images[shard].to(device)), labels[shard].to(device)).backward()
            optimizer.step()
        schedule.step()
        with torch.no_grad():
            scores, labels = model.eval()(test[0][shard].to(device)), test[1][shard].to(device)
        loss = average(cross_entropy(scores, labels).item(), "loss")
        accuracy = average((scores.argmax(1) == labels).float().mean().item(), "accuracy")
        if bps.rank() == 0:
            print(f"epoch {epoch + 1}: test loss {loss:.4f}, accuracy {accuracy:.1%}")
    return model


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--dropout", type=float, default=0.25)
    train(**vars(parser.parse_args()))
