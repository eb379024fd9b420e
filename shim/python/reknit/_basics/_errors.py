"""The ways in which a worker gives up, beyond those that scripts know of.

Neither is an ``Exception``: a script that caught one would go on with state that is not right.
"""


class JoinRefused(BaseException):
    """This joiner cannot become what its seat's first holder was."""


class Stranded(BaseException):
    """This worker has state that cannot be taken back to the last commit."""


class Damaged(Exception):
    """A checkpoint's files are not as they were written."""
