"""The engine's own failure. Users' mistakes are `ehr_models.errors.InputError`."""


class StudyFailed(Exception):
    """Training cannot go on, for a reason that the message shows."""
