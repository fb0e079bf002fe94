"""Streaming DiLoCo in one process, on flat arrays by name. It shares no code with the adapters."""

import numpy as np


class StreamingReference:
    def __init__(self, start, fragments, inner_steps, overlap_steps, lr=0.7):
        self.values = {name: np.array(each).reshape(-1) for name, each in start.items()}
        self._velocities = {name: np.zeros_like(each) for name, each in self.values.items()}
        names = list(start)
        order = [name for first in range(fragments) for name in names[first::fragments]]
        places = [(name, at) for name in order for at in range(self.values[name].size)]
        cuts = [len(places) * each // fragments for each in range(fragments + 1)]
        self._fragments = [places[cuts[each] : cuts[each + 1]] for each in range(fragments)]
        self._slot, self._overlap, self._lr = inner_steps // fragments, overlap_steps, lr
        self._steps = self._rounds = self._sent_at = 0
        self._flying = None

    def after_step(self, trainers):
        """Each trainer is a dict of flat arrays, which this changes."""
        self._steps += 1
        if self._steps == self._sent_at + self._overlap:
            self._land(trainers)
        if self._steps % self._slot == 0:
            self._send(trainers)
            if not self._overlap:
                self._land(trainers)

    def finish(self, trainers):
        has_just_sent = bool(self._flying) and self._sent_at == self._steps
        self._land(trainers)
        for _ in self._fragments[has_just_sent:]:
            self._send(trainers)
            self._land(trainers)

    def _send(self, trainers):
        self._flying, self._sent_at = self._fragments[self._rounds % len(self._fragments)], self._steps
        self._rounds += 1
        for name, at in self._flying:
            change = self.values[name][at] - np.mean([each[name][at] for each in trainers])
            self._velocities[name][at] = 0.9 * self._velocities[name][at] + change
            self.values[name][at] -= self._lr * (change + 0.9 * self._velocities[name][at])

    def _land(self, trainers):
        kept = 0.5 * (self._steps > self._sent_at)
        for name, at in self._flying or ():
            for each in trainers:
                each[name][at] = kept * each[name][at] + (1 - kept) * self.values[name][at]
        self._flying = None
