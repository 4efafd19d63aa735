"""Print the coverage of `group_effects()`, and the width of its intervals against those at the true sd."""

import numpy as np

import ratefit as rf

REPLICATES = 200
# The number of groups, the expected events in a typical one, and the sd.
DESIGNS = [(20, 10, 0.2), (5, 50, 0.1), (5, 50, 0.5), (50, 2, 0.3), (50, 20, 0.5), (100, 0.5, 1.0)]


def measure_coverage(group_count, mean, sd, random):
    groups, covered, widths = np.repeat(np.arange(group_count), 5), [], []
    for _ in range(REPLICATES):
        ratios = np.exp(random.normal(0, sd, group_count))
        data = {"y": random.poisson(mean / 5 * ratios[groups]), "g": groups}
        lower, upper = rf.fit("y ~ 1 + (1 | g)", data).group_effects()["lower", "upper"].to_numpy().T
        covered.append(((lower <= ratios) & (ratios <= upper)).mean())
        # The conditional covariance of the effects at the true values, with the intercept estimated.
        information = mean * ratios
        hessian = np.diag(information + sd**-2) - np.outer(information, information) / information.sum()
        widths.append(
            np.log(upper / lower).mean() / (2 * 1.96 * np.sqrt(np.linalg.inv(hessian).diagonal()).mean())
        )
    return np.mean(covered), np.median(widths)


if __name__ == "__main__":
    generator = np.random.default_rng(2)
    for design in DESIGNS:
        coverage, width = measure_coverage(*design, generator)
        print("|", " | ".join(map(str, design)), f"| {coverage:.1%} | {width:.2f} |", flush=True)
