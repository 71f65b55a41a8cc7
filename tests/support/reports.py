import fusewright as fw
from fusewright.reporting.journal import Journal


def report_of(*sites, notes=()):
    journal = Journal()
    journal.add_graph("decode", sites)
    return journal.report("h100", {"level": 2}, notes)


def notes(model):
    return " ".join(note.message for note in fw.report(model).notes)
