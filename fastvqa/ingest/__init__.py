"""From users' files to a prepared folder."""
