"""Launches and waits for the host on the stand-in accelerator. They say nothing about time."""

import defend
from benchmarks.common import cases, header, row
from tests.second_device import counts


def main() -> None:
    header("model", "work", "launches", "waits", "robust accuracy", "on the CPU")
    for name, model, data in cases({"fast": 100, "goodfellow": 100}):
        on_cpu = defend.evaluate(model, data, device="cpu").robust_accuracy
        model.to("sim")
        counts.clear()
        defend.pgd(model, *data)
        row(name, "`pgd`, 40 steps", counts["launches"], counts["waits"], "", "")
        counts.clear()
        robust = defend.evaluate(model, data).robust_accuracy
        row(
            name,
            "`evaluate`",
            counts["launches"],
            counts["waits"],
            f"{robust:.0%}",
            f"{on_cpu:.0%}",
        )


if __name__ == "__main__":
    main()
