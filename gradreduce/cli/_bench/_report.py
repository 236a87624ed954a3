"""Turns measurements into a recommendation and a table."""

from gradreduce.cli._bench._measure import BASELINE, Measurement

# A smaller gain is within the noise, and not worth any loss of accuracy.
WORTHWHILE = 1.2


def recommend(measurements: list[Measurement]) -> tuple[str, str]:
    """A compressor's name or "none", and the reason."""
    by_name = {found.name: found for found in measurements}
    if by_name[BASELINE].bytes_per_step == 0:
        return "none", "one replica sends nothing; use gradreduce run, or several devices"
    exact = max(found.speedup for found in measurements if found.name in (BASELINE, "none"))
    lossy = [found for found in measurements if found.name not in (BASELINE, "none")]
    gains = [found for found in lossy if found.speedup >= WORTHWHILE * exact]
    if not gains:
        return "none", f"no compressor is {WORTHWHILE}x as fast as an exact mean here"
    fastest = max(found.speedup for found in gains)
    close = [found for found in gains if found.speedup * WORTHWHILE >= fastest]
    best = min(close, key=lambda found: found.error)
    saved = best.time_ms * (best.speedup - 1)
    return best.name, (
        f"the most accurate of the fastest. It saves {saved:.3g} ms an exchange; weigh that "
        f"against your whole step, and check the model's quality"
    )


def table(measurements: list[Measurement]) -> str:
    lines = [f"{'':<10}{'time, ms':>10}{'speed-up':>10}{'bytes sent':>15}{'error':>10}"]
    lines += [
        f"{name:<10}{time_ms:>10.2f}{speedup:>9.2f}x{sent:>15,}{error:>10.2g}"
        for name, time_ms, speedup, sent, error in measurements
    ]
    return "\n".join(lines)
