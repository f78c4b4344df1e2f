"""Step agreement: how a job's ranks save at one step without the control plane.

One rank hosts a `Coordinator`, and every rank talks to it through a `Member`.

Choosing the step. The coordinator sends `freeze`. Each member's thread answers with the first step
after which it can still stop, and its main thread may not leave that step until `target`, the
highest answer, arrives. No rank has passed the target, so all reach it; and since the main thread is
never asked anything, it may be blocked in a collective throughout.

Doing things together. Ranks `meet` at named points, and are `released` when all have come: `joined`
and `restored` at the start, then `begin`, `written` and `synced` for each save.

Every wait also ends with `failed` (some rank did), `ended` (some rank has left), or, before the
first step, `dismissed` (a notice came while there was nothing to save).
"""
