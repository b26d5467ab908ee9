"""`pipeline_default.py` on one tile, in a given dtype, and limited to a caption's length: MODEL IMAGE PROMPT DTYPE"""

import sys

from transformers import pipeline

model, image, prompt, dtype = sys.argv[1:]
message = {"role": "user", "content": [{"type": "image", "path": image}, {"type": "text", "text": prompt}]}
captioner = pipeline("image-text-to-text", model, dtype=dtype)
captioner.processor.image_processor.do_image_splitting = False
captioner.processor.image_processor.size = {"longest_edge": 512}
print(captioner(text=[message], return_full_text=False, max_new_tokens=40)[0]["generated_text"])
