"""Step agreement: how a job's ranks save at one step without the control plane.

One rank hosts a `Coordinator`, and every rank talks to it through a `Member`.

Choosing the step. The coordinator sends `freeze`. Each member's thread answers with the last gate
that its main thread has passed, and the next gate stays shut until `target`, the highest answer,
arrives. All save after the step that follows the target. No rank has passed that, so all reach it;
and since the main thread is never asked anything, it may be blocked in a collective throughout.

There is a gate after each step, and there may be more between steps, as in an evaluation. If time is
short and nothing is unsaved, the ranks halt at the first of those beyond the target instead.

Doing things together. Ranks `meet` at named points, and are `released` when all have come.

    at the start   joined, summed (for each checkpoint until one is whole), restored, ready
    in a save      begin, returned, written, synced, summed

A rank brings its save's fault to the next point, so that all hear of it there and stay in step.

Every wait also ends with `failed` (some rank did), `ended` (some rank has left), `restart` (the run
cannot go on in these processes) or, before the first step, `dismissed` (a notice came while there
was nothing to save).
"""
