"""Seeded random changes to a table of accounts, as SQL. A negative balance will break the contract."""

from random import Random

TABLE = """
CREATE TABLE accounts (
  id integer PRIMARY KEY,
  email text NOT NULL,
  balance numeric(12, 2) NOT NULL,
  opened timestamp NOT NULL DEFAULT '2026-01-02 03:04:05.678901',
  notes text
);
ALTER TABLE accounts ALTER notes SET STORAGE EXTERNAL;
"""
#: Few keys and few values, so that deleted keys return, and rows change back to what they were.
_IDS = range(1, 61)
_VALID, _BROKEN = ("0", "10.50", "250"), ("-0.01", "-75")


class Workload:
    def __init__(self, seed):
        self._chance = Random(seed)
        self._ids = set()

    def first_rows(self):
        return "".join(self._insert() for _ in range(30)) + "".join(self._write_notes() for _ in range(10))

    def changes(self, count):
        return "".join(
            self._transaction() if self._chance.random() < 0.15 else self._one() for _ in range(count)
        )

    def _transaction(self):
        return f"BEGIN;\n{''.join(self._one() for _ in range(self._chance.randint(2, 8)))}COMMIT;\n"

    def _one(self):
        weights = {self._update: 10, self._update_many: 1, self._write_notes: 1}
        if len(self._ids) > 10:
            weights |= {self._delete: 4}
        if len(self._ids) < len(_IDS) - 10:
            weights |= {self._insert: 2, self._copy: 1, self._change_key: 2}
        return self._chance.choices(list(weights), list(weights.values()))[0]()

    def _insert(self):
        id = self._new_id()
        return f"INSERT INTO accounts VALUES ({id}, 'u{id}@example.com', {self._balance()});\n"

    def _copy(self):
        """Its rows share one log position."""
        rows = "".join(f"{self._new_id()}\tcopied@example.com\t{self._balance()}\n" for _ in range(3))
        return f"COPY accounts (id, email, balance) FROM STDIN;\n{rows}\\.\n"

    def _update(self):
        return f"UPDATE accounts SET balance = {self._balance()} WHERE id = {self._some_id()};\n"

    def _update_many(self):
        return (
            f"UPDATE accounts SET balance = {self._balance()} WHERE id % 9 = {self._chance.randrange(9)};\n"
        )

    def _write_notes(self):
        """They are big, so later events have a placeholder for them."""
        notes = f"repeat('{self._chance.randbytes(4).hex()}', 300)"
        return f"UPDATE accounts SET notes = {notes} WHERE id = {self._some_id()};\n"

    def _delete(self):
        self._ids.remove(id := self._some_id())
        return f"DELETE FROM accounts WHERE id = {id};\n"

    def _change_key(self):
        """Debezium would not send unchanged notes under the new key."""
        old, new = self._some_id(), self._new_id()
        self._ids.remove(old)
        return f"UPDATE accounts SET id = {new}, notes = NULL WHERE id = {old};\n"

    def _balance(self):
        return self._chance.choice(_BROKEN if self._chance.random() < 0.2 else _VALID)

    def _some_id(self):
        return self._chance.choice(sorted(self._ids))

    def _new_id(self):
        self._ids.add(id := self._chance.choice(sorted(set(_IDS) - self._ids)))
        return id
