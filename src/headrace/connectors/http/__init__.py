"""The page source for a connector with a `url`. `source` builds requests and reads pages, using `pagers` for
the paging style, `auth` for credentials, `transport` for the exchange, and `replies` to classify errors.
"""
