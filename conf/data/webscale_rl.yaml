# Documents: Salesforce's Webscale-RL, passages with a question and an answer.
path: Salesforce/Webscale-RL
files: [data/part-*.parquet]
template: "Context:\n{pretrain_text}\n\nDomain: {domain}\nPersona: {persona}\n\nQuestion: {question}\nAnswer: {answer}"
document_end: newline
