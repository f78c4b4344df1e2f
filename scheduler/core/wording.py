"""Quantities and lists as they read in a sentence."""

from collections.abc import Sequence

from scheduler.core.model import WHOLE_GPU, Demand, JobView, RoleView

MOST_NAMED = 3


def plural(count: float, noun: str) -> str:
    number = f"{count:,.3f}".rstrip("0").rstrip(".")
    return f"{number} {noun}{'' if count == 1 else 's'}"


def gpus(milli: int) -> str:
    return plural(milli / WHOLE_GPU, "GPU")


def cpus(milli: int) -> str:
    return plural(milli / 1000, "CPU")


def memory(size: int) -> str:
    for unit, scale in (("TiB", 1 << 40), ("GiB", 1 << 30), ("MiB", 1 << 20)):
        if size >= scale:
            return f"{size / scale:.4g} {unit}"
    return plural(size, "byte")


def duration(seconds: float) -> str:
    for unit, scale in (("day", 86_400), ("hour", 3600), ("minute", 60)):
        if seconds >= 2 * scale:
            return plural(round(seconds / scale), unit)
    return plural(round(seconds), "second")


def listed(items: Sequence[str], last: str = "and") -> str:
    return f"{', '.join(items[:-1])} {last} {items[-1]}" if len(items) > 1 else "".join(items)


def jobs(ids: Sequence[int]) -> str:
    names = [str(job) for job in ids[:MOST_NAMED]]
    if len(ids) > MOST_NAMED:
        names.append(f"{len(ids) - MOST_NAMED:,} more")
    return f"{'job' if len(ids) == 1 else 'jobs'} {listed(names)}"


def job_and_needs(job: JobView) -> str:
    needs = gpus(job.least_gpu_milli) if job.least_gpu_milli else plural(sum(job.counts()), "replica")
    return f"job {job.id}, which needs {needs}"


def demand(each: Demand) -> str:
    amounts = [
        gpus(each.gpu_milli) if each.gpu_milli else "",
        f"{memory(each.gpu_memory)} of GPU memory" if each.gpu_milli and each.gpu_memory else "",
        cpus(each.cpu_milli) if each.cpu_milli else "",
        f"{memory(each.memory)} of memory" if each.memory else "",
    ]
    return listed([amount for amount in amounts if amount])


def replicas(role: RoleView, count: int) -> str:
    """For example "2 worker replicas with 1 GPU and 4 CPUs each"."""
    text = plural(count, f"{role.name} replica")
    if amounts := demand(role.demand):
        text += f" with {amounts}{'' if count == 1 else ' each'}"
    return text
