"""Minimal studies, and parsers for their reports."""

from html.parser import HTMLParser

import numpy as np

from rlkit.envs.lake.env import FrozenLake
from rlkit.experiments.comparing import add_comparison
from rlkit.reports.report import Report

SPECIAL_NAMES = "<script>", "=1+1", "a_b&c", "$x^$ \\input{a} 5% | [b]", "_hidden", "@sum"


class ReportPage(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts, self.links = set(), [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, text):
        self.texts.append(text)


class TimedLake(FrozenLake):
    """A lake with a metric that is undefined for unsuccessful episodes."""

    def measure(self, ids, success, step_on):
        return {"steps_to_goal": np.where(success, self.elapsed_steps[ids], np.nan)}


def make_study(arms, seeds=2):
    def small(lab):
        report = Report("Small")
        add_comparison(report, lab.train(arms, seeds))
        return report

    return small


def get_result_mtimes(directory):
    return {path: path.stat().st_mtime_ns for path in directory.rglob("evaluation.json")}
