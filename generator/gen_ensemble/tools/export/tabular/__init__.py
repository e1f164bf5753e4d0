"""Exports a scikit-learn Pipeline or estimator, or a model of XGBoost, LightGBM or CatBoost.

The steps are followed with a symbol for each column (`features`), and written as one ONNX model. Vocabularies stay
outside it, as the spec's encoders, so that an unknown value is refused before requests are batched together.
"""
