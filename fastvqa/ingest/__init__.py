"""From users' files to questions and images: `documents`, `question_files`, `splits`, `image_keys`, in that order."""
