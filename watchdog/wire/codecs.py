"""The readers and writers of the table in `routes`, by format."""

from .routes import ApiFormat

READERS = {api: api.spec.reader for api in ApiFormat}
WRITERS = {api: api.spec.writer for api in ApiFormat if api.spec.writer}
