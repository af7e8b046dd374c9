"""Converting torch models: a client of the public functions and layers."""

from . import migrations

migrations.answer_to_old_names()
