# Writes curves.csv and r_smooths.json: Rscript r_smooths.R, in this directory.
library(mgcv)
set.seed(11)
n <- 500
rows <- data.frame(
  x = round(runif(n), 3), z = round(rgamma(n, 4), 2), month = sample(12, n, TRUE), dose = round(runif(n, 0, 2), 2),
  f = factor(sample(c("a", "b", "c"), n, TRUE)), g = factor(sprintf("g%02d", sample(25, n, TRUE))),
  time = round(runif(n, 0.5, 2), 2), w = sample(3, n, TRUE)
)
eta <- with(rows, 0.8 * sin(5 * x + (f == "b")) + 0.5 * log(z) + 0.3 * cos(month * pi / 6) + 0.3 * dose * x)
rows$y <- rpois(n, rows$time * exp(eta))
rows$over <- rnbinom(n, mu = 3 * rows$time * exp(eta), size = 3)
rows$rare <- rpois(n, 0.06 * rows$time * exp(2 * eta - 1))
rows$grouped <- rpois(n, rows$time * exp(eta + rnorm(25, 0, 0.5)[rows$g]))
write.csv(rows, "curves.csv", row.names = FALSE, quote = FALSE)

cases <- list(
  additive = list("y ~ s(x) + s(z, k=6) + f", y ~ s(x, bs = "cr") + s(z, k = 6, bs = "cr") + f),
  by_factor = list("y ~ s(x, by=f) + log(z)", y ~ f + s(x, by = f, bs = "cr") + log(z)),
  by_number = list("y ~ s(x, by=dose) + s(z)", y ~ s(z, bs = "cr") + s(x, by = dose, bs = "cr")),
  cyclic = list("y ~ s(x) + s(month, k=7, period=12)", y ~ s(x, bs = "cr") + s(month, k = 7, bs = "cc")),
  tensor = list("y ~ te(x, z, k=c(6, 4))", y ~ te(x, z, k = c(6, 4))),
  rare = list("rare ~ s(x) + s(z)", rare ~ s(x, bs = "cr") + s(z, bs = "cr")),
  absorbed = list("grouped ~ s(x) + dose | g", grouped ~ s(x, bs = "cr") + dose + g),
  mixed = list("grouped ~ s(x) + dose + (1 | g)", grouped ~ s(x, bs = "cr") + dose + s(g, bs = "re")),
  negbin = list("over ~ s(x) + s(z) + f", over ~ s(x, bs = "cr") + s(z, bs = "cr") + f, nb()),
  linear = list("over ~ s(x) + s(z)", I(over / time) ~ s(x, bs = "cr") + s(z, bs = "cr"), gaussian())
)
new <- rows[1:12, ]
new$x[1:2] <- c(-0.1, 1.1)
answers <- lapply(names(cases), function(name) {
  case <- cases[[name]]
  is_linear <- name == "linear"
  formula <- if (is_linear) case[[2]] else update(case[[2]], . ~ . + offset(log(time)))
  model <- gam(formula, if (length(case) > 2) case[[3]] else poisson(), rows, method = "REML",
               knots = list(month = seq(1, 13, 2)))
  prediction <- predict(model, transform(new, time = 1), se.fit = TRUE)
  list(
    formula = case[[1]], family = if (name %in% c("negbin", "linear")) name else "poisson",
    eta = as.vector(prediction$fit), se = as.vector(prediction$se.fit), edf = I(unname(summary(model)$edf)),
    coef = as.list(coef(model)[seq_len(model$nsdf)]), loglik = as.numeric(logLik(model)), total_edf = sum(model$edf),
    alpha = if (name == "negbin") 1 / model$family$getTheta(TRUE) else 0
  )
})
# A hurdle's likelihood factorises, so its binary part is a logistic model.
binary <- gam(I(y > 0) ~ s(x, bs = "cr") + dose, binomial, rows, method = "REML")
hurdle <- list(edf = summary(binary)$edf, dose = coef(binary)[["dose"]], se = summary(binary)$se[["dose"]])
jsonlite::write_json(list(new = new, cases = setNames(answers, names(cases)), hurdle = hurdle), "r_smooths.json",
                     dataframe = "columns", auto_unbox = TRUE, digits = 8)
