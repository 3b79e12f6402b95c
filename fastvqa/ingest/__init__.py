"""From users' files to a prepared folder: `documents`, `question_files`, `splits`, `preparation`, in that order."""
