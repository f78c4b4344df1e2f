"""Runs the scripts that use the one-line forms."""

import json

from tests.runtime.harness import SCRIPTS, exit_codes

ENVIRONMENTS = {"huggingface": "torch", "lightning": "torch", "keras": "tensorflow"}
# Keras 3 cannot fit across TensorFlow workers.
SIZES = {"huggingface": 2, "lightning": 2, "keras": 1}


class Training:
    """The attempts of one script, and what its rank 0 has said in all of them."""

    def __init__(self, job, trainer, size, options):
        self.job, self.trainer, self.size, self.options = job, trainer, size, options
        self.gangs = []

    def attempt(self, code=0, size=None, in_muster=True, env=None, **options):
        """Runs to its end, which must be `code` on every rank. Returns rank 0."""
        size = size or self.size
        options = {"folder": str(self.job.home / f"output-{id(self)}"), **self.options, **options}
        command = ["python", "-S", SCRIPTS / f"{self.trainer}_trainer.py", json.dumps(options)]
        shared = {"WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": self.job.hold_port()}
        gang = []
        for rank, muster in enumerate(self.job.new_attempt(size)):
            place = shared | {"RANK": rank, "NODE_RANK": rank, "LOCAL_RANK": 0} | (env or {})
            variables = (muster if in_muster else {}) | {name: str(value) for name, value in place.items()}
            gang.append(self.job.spawn(command, variables))
        assert exit_codes(gang) == [code] * size, "\n".join(process.errors[-3000:] for process in gang)
        self.gangs.append(gang)
        return gang[0]

    def preempt(self, moment, **options):
        """Returns the step that the next attempt starts from."""
        self.attempt(42, notice_at=moment, **options)
        return max(self.job.committed_steps(), default=0)

    def events(self, kind):
        return [event for gang in self.gangs for event in gang[0].events(kind)]

    @property
    def story(self):
        return {kind: self.events(kind) for kind in ("step", "evaluated", "done")}


def undisturbed(run):
    """The story of the same script with no callback."""
    plain = Training(run.job, run.trainer, run.size, run.options)
    plain.attempt(callback=None)
    return plain.story
