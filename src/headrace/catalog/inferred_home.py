"""The inferred home: how a stream's Kafka keys are made from its records, where no file names a home."""

from msgspec.structs import replace

from headrace.catalog.catalog import Catalog
from headrace.catalog.manifest import Manifest, StreamKeys, home_is_fixed
from headrace.contracts.home_key import HomeKeyExtractor
from headrace.contracts.key_formats import KeyFormat, KeyPart
from headrace.contracts.stream import Stream
from headrace.core.stored import StoredJson


class InferredHome(StoredJson, frozen=True):
    """Kept in the catalog, and written before any record that depends on it is accepted."""

    #: Each gives the home key of every record accepted so far. The empty format is the primary key as
    #: text. With no format, nothing has been accepted.
    formats: tuple[KeyFormat, ...] = ()
    #: Other ways in which producers write the fields of the one format. Such a key has that format's home.
    spellings: tuple[KeyFormat, ...] = ()
    #: While the primary key is the only format: the fields that were null in every accepted record. Keys
    #: may yet turn out to come from those.
    always_null: frozenset[str] = frozenset()
    #: Whether the gate has stopped to ask for `home`.
    asked: bool = False
    #: Whether records of several types have been held against the formats.
    several_types: bool = False

    def for_types(self, keys: StreamKeys) -> "InferredHome":
        """Keys that were the primary key of a lone type may turn out to be a field that all types share."""
        if self.several_types or not keys.types:
            return self
        first, is_open = keys.types[0].primary, () in self.formats and not self.spellings
        named = ((KeyPart("text", first[0]),),) if is_open and len(first) == 1 else ()
        return replace(self, formats=tuple(dict.fromkeys(self.formats + named)), several_types=True)

    def home(self, keys: StreamKeys, *, overrules_keys: bool) -> HomeKeyExtractor:
        formats = self.formats[0], overrules_keys, self.spellings
        return HomeKeyExtractor((), keys.primary, *formats, keys.primary_by_type)

    def moves_state(self, fields: tuple[str, ...], primary_key: tuple[str, ...]) -> bool:
        """Whether accepted records would have another home key under a home of these fields."""
        if not (self.formats and fields) or (fields == primary_key and () in self.formats):
            return False
        return len(fields) > 1 or (KeyPart("text", fields[0]),) not in self.formats


def inferred_home_key(stream: str) -> str:
    return f"home/{stream}"


def read_inferred_home(catalog: Catalog, stream: str) -> InferredHome:
    return catalog.load(inferred_home_key(stream), InferredHome) or InferredHome()


def home_of(catalog: Catalog, manifest: Manifest) -> HomeKeyExtractor:
    """The home by which the gate accepts the stream's records."""
    keys = manifest.keys
    was_inferred = (keys.infers_home or keys.inferred_until) and not keys.partitioned
    if was_inferred and (inferred := read_inferred_home(catalog, manifest.stream)).formats:
        return inferred.home(keys, overrules_keys=keys.infers_home)
    return HomeKeyExtractor.of(keys)


def state_can_move(stream: Stream) -> bool:
    """Whether the home may change: duplicates can be looked up under two, transitions and tombstones not."""
    has_transitions = any(one.contract.transitions for one in stream.versions)
    return not has_transitions and stream.pipeline.tombstones != "pass"


def require_usable_home(catalog: Catalog, manifest: Manifest, stream: Stream) -> None:
    """Raises ConfigError if `home` changes an inferred home, unless the gate has asked for it."""
    if manifest.keys.infers_home and stream.pipeline.home:
        inferred = read_inferred_home(catalog, stream.name)
        moves = inferred.moves_state(stream.home, manifest.keys.primary)
        if moves and not (inferred.asked and state_can_move(stream)):
            raise home_is_fixed(stream, ())
